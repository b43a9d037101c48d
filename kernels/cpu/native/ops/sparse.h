// Choosing the keys that a query sees, and attention over those.
#pragma once
