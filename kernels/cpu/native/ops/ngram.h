// Hashed n-gram embeddings.
#pragma once
