"""Refuse circles of imports between modules, counting those for types and inside functions.

import-linter finds circles between sibling packages, but not those through a package's own `__init__`.
"""

import sys
from graphlib import CycleError, TopologicalSorter

import grimp

graph = grimp.build_graph("iron", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
try:
    TopologicalSorter(imports).prepare()
except CycleError as error:
    sys.exit(f"These modules import each other in a circle: {' <- '.join(error.args[1])}")
