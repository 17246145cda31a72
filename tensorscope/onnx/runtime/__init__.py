"""The generated program as a module that can be called and traced."""
