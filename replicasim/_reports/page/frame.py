"""What all pages share: the style, the scripts and a policy that allows no request."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from replicasim._support.source import Source
from replicasim._support.words import byte_size, counted, duration


def framed(template: str, script_names: Sequence[str], /, **values: object) -> str:
    """A page from a template that extends `frame.html`. The scripts run in this order."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(byte_size=byte_size, counted=counted, duration=duration)
    environment.globals.update(Source=Source)
    style, scripts = _asset("page.css"), [_asset(f"{name}.js") for name in script_names]
    page = environment.get_template(template)
    return page.render(policy=_policy(style, scripts), style=style, scripts=scripts, **values)


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text("utf-8")


def _policy(style: str, scripts: Sequence[str]) -> str:
    """A Content-Security-Policy that allows this style and these scripts, and no request."""

    def digest(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    return (
        "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
        f"style-src {digest(style)}; script-src {' '.join(map(digest, scripts))}"
    )
