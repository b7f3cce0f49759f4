"""Sphinx's settings for `make docs`, and the directive that lists recipe keys."""

import json

from sphinx.util.docutils import SphinxDirective

import rollpack
from rollpack.recipes.schema import json_schema

project = "rollpack"
release = rollpack.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]

# The source folder is the repository's root, so that the same links work on the site and in a clone.
root_doc = "docs/index"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "build", "datasets"]
myst_heading_anchors = 3
smartquotes = False  # They would turn the two hyphens of a flag into a dash.

default_role = "literal"  # Docstrings put code between single backticks.
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "none"
add_module_names = False

html_theme = "furo"
html_show_copyright = False

SCHEMA = json_schema()
LIMITS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def tables_in(field):
    """The schemas of the tables that a field may hold, whether alone, in a list or by name."""
    if field is None:
        return []
    if "$ref" in field:
        return [SCHEMA["$defs"][field["$ref"].rpartition("/")[2]]]
    inner = [*field.get("anyOf", []), *field.get("patternProperties", {}).values(), field.get("items")]
    return [table for each in inner for table in tables_in(each)]


def row(key, field):
    default = field.get("default")
    shown = "" if default in (None, [], {}) else f"`{json.dumps(default)}`"
    forms = field.get("anyOf", [field])
    allowed = [f"`{choice}`" for form in forms for choice in form.get("enum", [])]
    allowed += [f"{sign} {form[limit]:,}" for form in forms for limit, sign in LIMITS.items() if limit in form]
    return f"| `{key}` | {shown} | {', '.join(allowed)} | {field.get('description', '')} |"


def rows(table, prefix=""):
    for key, field in table["properties"].items():
        yield row(prefix + key, field)
        for inner in tables_in(field):
            yield from rows(inner, f"{prefix}{key}.")


class RecipeKeys(SphinxDirective):
    """Lists the keys of the recipe's table of that name, or without a name those that stand only at the top."""

    optional_arguments = 1

    def run(self):
        top = SCHEMA["properties"]
        if self.arguments:
            lines = list(rows(tables_in(top[self.arguments[0]])[0]))
        else:
            source_keys = tables_in(top["sources"])[0]["properties"]
            lines = [row(key, field) for key, field in top.items() if key not in source_keys and "$ref" not in field]
        head = ["| Key | Default | Allowed | Meaning |", "|---|---|---|---|"]
        return self.parse_text_to_nodes("\n".join(head + lines))


def setup(app):
    app.add_directive("recipe-keys", RecipeKeys)
