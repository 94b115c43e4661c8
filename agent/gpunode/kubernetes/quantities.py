"""Kubernetes' quantities, in which 1000 may come back as "1k"."""

from decimal import Decimal

from lightkube.utils.quantity import parse_quantity

from gpunode.errors import Invalid


def quantity(text: object) -> Decimal:
    try:
        return parse_quantity(str(text)) or Decimal(0)
    except ValueError:
        raise Invalid(f"{text!r:.60} is not a quantity") from None
