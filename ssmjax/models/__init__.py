"""Language models, all under the contract in `contract.py`."""
