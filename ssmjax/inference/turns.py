from ssmjax.inference.prefix_cache import PrefixCache

Turns = PrefixCache
