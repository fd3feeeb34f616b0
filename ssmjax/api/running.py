from ssmjax.training.running import Summary as Summary
