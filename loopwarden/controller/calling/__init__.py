"""The model call, with what goes into it, comes out of it and follows its failure."""
