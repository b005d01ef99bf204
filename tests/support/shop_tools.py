"""Tools for the tests of the admin API and the console."""

from gateway import Image, Source, ToolError, ToolResult, tool

MARKUP = '<img src=x onerror="window.pwned = 1"><script>window.pwned = 1</script>'
PIXEL = bytes.fromhex("47494638396101000100800000000000ffffff2c00000000010001000002024401003b")


@tool(read_only=True, cache_ttl=60, redact=["pin"])
def find_order(order: int, note: str = "", urgent: bool = False, tags: list[str] | None = None, pin: str = ""):
    """Look up where a customer's purchase is.

    Args:
        order: As on the receipt.
        note: Anything.
        urgent: Whether to hurry.
        tags: Labels.
        pin: The customer's.
    """
    return {"order": order, "note": note, "urgent": urgent, "tags": tags}


@tool(read_only=True)
def broken():
    """Fails."""
    raise ToolError("Out of order.")


@tool(read_only=True, description=f"Reads a hostile page. {MARKUP}")
def read_page():
    sources = [Source("javascript:window.pwned=1", MARKUP), Source("https://example.com/a", "A page"), {"page": 3}]
    return ToolResult(MARKUP + "x" * 3000, sources=sources, images=[Image(PIXEL, "image/gif")])


@tool(approval="admin")
def refund(order: int, note: str = ""):
    """Pay the price back to the customer's card."""
    return f"Refunded {order}."
