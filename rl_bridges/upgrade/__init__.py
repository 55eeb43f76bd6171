"""The only code that knows an old format. Loaders import it, so it imports no loader."""
