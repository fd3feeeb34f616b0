from ssmjax.experiments.sweep import sweep as sweep
