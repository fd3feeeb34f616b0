from ssmjax.experiments.compare import compare as compare
