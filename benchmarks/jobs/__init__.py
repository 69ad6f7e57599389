"""The models that are trained. `deep`, `wide` and `transformer` are also model scripts."""
