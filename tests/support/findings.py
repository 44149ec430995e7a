"""Compares findings that were made on different devices."""

FIELDS = "op phase module file line inside code kind cause hint values step chain candidates"


def what_it_says(finding):
    """All but the name of the device, and the means, which depend on the order of a sum."""
    if finding is None:
        return None
    tensors = filter(None, [*finding.inputs, finding.output])
    figures = [(x.dtype, x.shape, x.num_nan, x.num_inf, x.min, x.max, x.first_bad) for x in tensors]
    return {"figures": figures, **{name: getattr(finding, name) for name in FIELDS.split()}}
