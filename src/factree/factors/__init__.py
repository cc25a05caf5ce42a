"""The built-in factors. They use `@factor`, as users' factors do."""
