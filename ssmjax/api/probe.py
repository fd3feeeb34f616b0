from ssmjax.experiments.probe import probe as probe
