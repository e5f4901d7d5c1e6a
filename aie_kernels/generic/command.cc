// Keeps a step's command, since its object is released before the loops that count by it have run.
#include <iron/kernel.h>

using namespace iron;

extern "C" void IRON_NAME(Input object, Output command) { copy<IRON_BYTES>(command, object); }
