import argparse
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import atheris

from tests.fuzz import TARGETS

_LIBFUZZER_OPTIONS = ("-max_len=16384", "-len_control=100", "-timeout=20", "-reload=0")


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.fuzz",
        epilog="Other options go to libFuzzer, such as -max_total_time=60 or -runs=10000 -seed=1.",
    )
    parser.add_argument("target", choices=TARGETS)
    arguments, options = parser.parse_known_args()
    with atheris.instrument_imports(include=["finish_guard"], enable_loader_override=False):
        import_module("finish_guard.validation.completion")
        import_module("finish_guard.server.routes")
        import_module("finish_guard.dialects")
        import_module("finish_guard.adaptation.table")
        import_module("finish_guard.forwarding.attempt")
    target = import_module(f"tests.fuzz.{arguments.target}")
    from tests.fuzz.mutation import create_mutator

    # libFuzzer ends the process itself, so the corpus cannot be removed afterwards. Later runs build on it.
    corpus = Path(tempfile.gettempdir(), "finish-guard-fuzz", arguments.target)
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(target.generate_seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)
    defaults = [*_LIBFUZZER_OPTIONS, "-verbosity=0", "-print_final_stats=1", f"-artifact_prefix={corpus}-"]
    mutate = create_mutator(
        lambda data, max_size: atheris.Mutate(data, max_size)
    )  # atheris replaces Mutate when it starts
    atheris.Setup([sys.argv[0], str(corpus), *defaults, *options], target.check_input, custom_mutator=mutate)
    atheris.Fuzz()


main()
