"""Reading what a model is saved with: checkpoints, configs, tokenizers and photos."""
