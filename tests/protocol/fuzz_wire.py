"""Coverage-guided fuzzing of the wire decoder, which the test suite does not run.

pip install atheris
python tests/protocol/fuzz_wire.py CORPUS -max_total_time=600 -timeout=5 -malloc_limit_mb=128
"""

import sys
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))

with atheris.instrument_imports(include=["covey", "support"]):
    from covey.protocol import wire
    from support.envelopes import SAMPLES, check_decoding

if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for number, envelope in enumerate(SAMPLES):
        (corpus / f"sample-{number}").write_bytes(wire.encode(envelope))
    atheris.Setup(sys.argv, check_decoding)
    atheris.Fuzz()
