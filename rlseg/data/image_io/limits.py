"""Size limits that are checked from a file's header, before its pixels are decoded."""

from rlseg.utils.errors import check_argument

MAX_PIXELS = 160_000_000
MAX_SLICES = 10_000
MAX_BANDS = 256
MAX_VALUES = 640_000_000  # in one slice, over all of its bands
TOO_LARGE_MESSAGE = f"has more than {MAX_PIXELS:,} pixels. Downscale it or split it into tiles."


def check_size(name: object, pixel_count: int, band_count: int = 1) -> None:
    """Raises a UserError that starts with `name` if one slice exceeds a limit."""
    check_argument(
        band_count <= MAX_BANDS, f"{name} has over {MAX_BANDS} bands. Remove the unused bands."
    )
    check_argument(pixel_count <= MAX_PIXELS, f"{name} {TOO_LARGE_MESSAGE}")
    check_argument(
        pixel_count * band_count <= MAX_VALUES,
        f"{name} has more than {MAX_VALUES:,} values in one slice. Split it into tiles.",
    )
