// Attention over keys that each stand for a block of tokens.
#pragma once

#include "attend_compressed.h"
#include "compress.h"
