"""The vocabulary that every other package uses. Import it from the subpackages."""
