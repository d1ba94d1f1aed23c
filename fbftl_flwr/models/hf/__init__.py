"""Models of the `transformers` library, from the Hugging Face hub or from a folder."""
