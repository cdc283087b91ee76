"""Entries of `reward.custom`: their syntax, their modules, and a fingerprint of their source."""

import ast
import hashlib
import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from pointrft.utils.errors import PointRftError
from pointrft.utils.filesystem import translate_read_errors

_ENTRY = re.compile(
    r"(?:(?P<weight>-?[0-9]*\.?[0-9]+(?:e-?[0-9]+)?)\s*\*\s*)?"
    r"(?P<location>[^*]+\.py|\w[\w.]*):(?P<function>\w+)(?:@(?P<trainer>easyr1|verl|trl))?"
)


class RewardSpec(NamedTuple):
    weight: float
    location: str  # a module's name, or a path that ends in .py
    function_name: str
    trainer: str  # whose signature the function has; empty for our own

    @property
    def file(self) -> Path | None:
        return Path(self.location).expanduser() if self.location.endswith(".py") else None

    @property
    def name(self) -> str:
        return f"{self.file.stem if self.file else self.location}:{self.function_name}"


def parse_reward_spec(entry: str) -> RewardSpec:
    if not (match := _ENTRY.fullmatch(entry)):
        raise PointRftError(
            f"the reward {entry!r} is not [WEIGHT*]MODULE_OR_FILE:function[@easyr1|@verl|@trl]"
        )
    return RewardSpec(
        float(match["weight"] or 1), match["location"], match["function"], match["trainer"] or ""
    )


def import_reward_module(spec: RewardSpec) -> ModuleType:
    _extend_import_path(spec)
    try:
        if not spec.file:
            return importlib.import_module(spec.location)
        # The name is not the file's own, which may be a standard module's: EasyR1's example is math.py.
        name = f"pointrft_reward_{hashlib.sha256(bytes(spec.file.resolve())).hexdigest()[:16]}"
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(spec.file.absolute())
        exec(compile(spec.file.read_bytes(), module.__file__, "exec", dont_inherit=True), module.__dict__)
    except Exception as error:
        raise PointRftError(
            f"cannot import the reward {spec.location}:{spec.function_name}: {error!r}"
        ) from error
    return module


def compute_reward_fingerprint(entries: Sequence[str]) -> str:
    """Covers each entry's file and the local files that it imports. Empty without entries."""
    sources: dict[Path, bytes] = {}
    pending = [_find_source_file(parse_reward_spec(entry)) for entry in entries]
    for file in pending:  # grows as imports are found
        if file.resolve() not in sources:
            with translate_read_errors(file):
                sources[file.resolve()] = file.read_bytes()
            pending += _iter_local_imports(file, sources[file.resolve()])
    return hashlib.sha256(repr(list(sources.values())).encode()).hexdigest() if entries else ""


def _extend_import_path(spec: RewardSpec) -> None:
    """`python -m` and torchrun search the working directory, but the `pointrft` script does not."""
    directories = [Path.cwd(), *([spec.file.absolute().parent] if spec.file else [])]
    sys.path.extend(path for path in dict.fromkeys(map(str, directories)) if path not in sys.path)
    importlib.invalidate_caches()


def _find_source_file(spec: RewardSpec) -> Path:
    if spec.file:
        return spec.file
    if not (file := getattr(import_reward_module(spec), "__file__", None)):
        raise PointRftError(f"the module of the reward {spec.name} has no source file")
    return Path(file)


def _iter_local_imports(file: Path, source: bytes) -> Iterator[Path]:
    """The imported files that are beside `file` or under the working directory."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # importing the file reports this
        return
    for node in nodes:
        roots = [file.parent, Path.cwd()]
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
            roots = list(file.absolute().parents[node.level - 1 : node.level]) if node.level else roots
        else:
            continue
        for name in names:
            if name.partition(".")[0] not in ("pointrft", *sys.stdlib_module_names):
                stems = [root.joinpath(*name.split(".")) for root in roots]
                candidates = (path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py"))
                yield from filter(Path.is_file, candidates)
