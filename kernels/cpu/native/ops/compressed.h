// Attention over keys that each stand for several tokens.
#pragma once
