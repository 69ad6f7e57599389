"""From an Ir to a Program, one file a pass. `pipeline.py` has their order."""
