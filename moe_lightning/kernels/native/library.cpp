// The one unit that is compiled. See `hatch_build.py`.
#include "attention.h"
#include "experts.h"
#include "head.h"
#include "linear.h"
#include "muon.h"
#include "norm.h"
#include "sorting.h"
