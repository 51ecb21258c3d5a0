"""What Rondel's classes for Lightning, Accelerate and Hugging Face's Trainer have in common."""
