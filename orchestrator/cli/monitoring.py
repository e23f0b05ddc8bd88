"""The commands that show what builds did."""

import json
from dataclasses import asdict

from pydantic import ByteSize

from kernelyard.cache import read_stats
from kernelyard.orchestrator.cli.flags import Json, with_options
from kernelyard.orchestrator.config import Options


@with_options()
def stats(options: Options, as_json: Json = False) -> None:
    """Show what the cache holds, and how well it has served."""
    counts = read_stats(options.cache_dir)
    rows = {
        "hits": f"{counts.hits:,}",
        "misses": f"{counts.misses:,}",
        "hit rate": f"{counts.hit_rate:.1%}",
        "entries": f"{counts.entries:,}",
        "bytes": f"{counts.bytes:,} ({ByteSize(counts.bytes).human_readable(separator=' ')})",
        "compile time saved": f"{counts.seconds_saved:,.2f} s",
        "compile time spent": f"{counts.seconds_compiling:,.2f} s",
        "failed compiles": f"{counts.failed:,}",
        "splits": f"{counts.splits:,}",
        "damaged entries": f"{counts.damaged:,}",
        "evicted entries": f"{counts.evicted:,}",
        "shared hits": f"{counts.shared_hits:,}",
        "shared faults": f"{counts.shared_faults:,}",
        "unsigned entries": f"{counts.unsigned:,}",
    }
    print(json.dumps(asdict(counts)) if as_json else "\n".join(f"{name:20}{value}" for name, value in rows.items()))


COMMANDS = (stats,)
