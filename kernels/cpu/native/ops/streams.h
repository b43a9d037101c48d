// Mixing several residual streams.
#pragma once
