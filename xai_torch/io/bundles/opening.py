"""A bundle as the command line names it."""

from xai_torch.apps.options import Opening
from xai_torch.errors import InputError
from xai_torch.io.bundles.loading import Bundle, open_bundle
from xai_torch.io.models import load_model


def opened(options: Opening, device: str) -> Bundle:
    model = None if options.model is None else load_model(options.model, options.trust)
    bundle = open_bundle(options.bundle, model, device, {}, progress=False)
    saved = bundle.contents.manifest.get("model", {}).get("outputs", {}).get("kind", options.output)
    if options.output not in (None, saved):
        raise InputError(
            f"--output {options.output} does not fit: the bundle was saved with {saved}."
        )
    return bundle
