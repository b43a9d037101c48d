"""Each operation's fields and their C++ types, in the order in memory. abi.py has the types."""
