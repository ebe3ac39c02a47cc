"""The names that `grep` takes as `type`. They are ripgrep's, for the common languages."""

import re

from fleetd.protocol.errors import invalid

_EXTENSIONS = {
    "c": "c h", "clojure": "clj cljc cljs", "cpp": "cpp cc cxx hpp hh hxx h inl", "cs": "cs", "csharp": "cs",
    "css": "css scss", "elixir": "ex exs eex heex", "erlang": "erl hrl", "fortran": "f f77 f90 f95",
    "fsharp": "fs fsx fsi", "graphql": "graphql graphqls", "groovy": "groovy gradle", "h": "h hh hpp",
    "haskell": "hs lhs", "html": "html htm ejs", "java": "java jsp properties", "js": "js jsx mjs cjs vue",
    "julia": "jl", "jupyter": "ipynb", "kotlin": "kt kts", "md": "md markdown mdx", "objc": "h m", "ocaml": "ml mli",
    "perl": "pl pm t", "protobuf": "proto", "py": "py pyi", "r": "R r Rmd", "ruby": "rb gemspec rake", "rust": "rs",
    "sass": "sass scss", "scala": "scala sbt", "sh": "sh bash zsh ksh", "tex": "tex sty cls bib", "tf": "tf tfvars",
    "ts": "ts tsx mts cts", "yaml": "yaml yml",
}  # fmt: skip
_ALIASES = {
    "python": "py", "javascript": "js", "typescript": "ts", "markdown": "md", "golang": "go", "shell": "sh",
    "bash": "sh", "terraform": "tf", "c++": "cpp", "yml": "yaml", "text": "txt",
}  # fmt: skip
_NAMES = {
    "make": "{[Mm]akefile,GNUmakefile,*.mk,*.mak}",
    "docker": "*Dockerfile*",
    "cmake": "{CMakeLists.txt,*.cmake}",
}


def glob_of(file_type: str) -> str:
    """A name that is not in the tables is taken for an extension, as `go`, `json` and `tsx` are."""
    name = file_type.lower().removeprefix(".")
    name = _ALIASES.get(name, name)
    if not re.fullmatch(r"[\w+-]+", name):
        raise invalid(f"type {file_type!r} is not a file type. Give one such as py, js or go, or use glob.")
    return _NAMES.get(name) or "{" + "".join(f"*.{each}," for each in _EXTENSIONS.get(name, name).split()) + "}"
