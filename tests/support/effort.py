"""How long the sweeps, soaks and fuzzers run. `make test-thorough` asks for their full size."""

import os

THOROUGH = os.environ.get("BLOCKSPREAD_TEST_THOROUGH") == "1"
