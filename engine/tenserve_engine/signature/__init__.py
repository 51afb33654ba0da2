"""A model as callers name it: the types of its values, and the check of what they send."""
