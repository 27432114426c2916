"""Llama and the language models that share its architecture."""
