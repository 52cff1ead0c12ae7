// Everything that the signatures in _signatures.py name.
#pragma once

#include "checkpoint.h"
#include "exchange.h"
#include "reads.h"
#include "report.h"
#include "shards.h"
#include "writes.h"

using embedding::add_rows;
using embedding::bags_of;
using embedding::route;
using embedding::Table;
