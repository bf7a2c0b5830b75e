"""The runtime's rules for columns' names, failing as a command does."""

from compiler.errors import InputError
from compiler.runtime import names


class Names(names.Names):
    failure = InputError
