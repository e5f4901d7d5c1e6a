// The kernels of patterns.cc as another file, for tests in which only one file is at fault.
#include "patterns.cc"
