from ssmjax.cli.main import main

main()
