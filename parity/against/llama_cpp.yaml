# What llama.cpp expects of a type's configs, where transformers' defaults do not meet it. Types are in alphabetical order.
#
#   class:   the name under `architectures` in config.json, if it is not that of transformers' class.
#   always:  keys that every example has, such as those that published configs have and transformers does not read.
#   usual:   values for the usual config, from which examples differ. A value may be an expression, as in `fuzz.values`.

llama: {}
