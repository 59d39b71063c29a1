"""Reads the georeference of an image file as GeoTIFF tags, wherever the file stores it."""

import io
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from defusedxml import ElementTree

from rlseg.utils.errors import UserError

Tags = list[tuple[Any, ...]]  # in the form of tifffile's `extratags`
_PIXEL_SCALE = 33550
_TIE_POINTS = 33922
_MATRIX = 34264
_KEYS = 34735
_KEY_TEXT = 34737
_GEOTIFF_TAGS = (_PIXEL_SCALE, _TIE_POINTS, _MATRIX, _KEYS, 34736, _KEY_TEXT, 50844)
_MODEL_KEY = 1024
_RASTER_KEY = 1025
_GEOGRAPHIC_KEY = 2048
_PROJECTED_KEY = 3072
_CITATION_KEY = 3073
_USER_DEFINED = 32767
_PIXEL_IS_POINT = 2
_GEOJP2_UUID = bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")
_CENTRE_TO_CORNER = np.array([[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]])


def read_georeference(path: Path) -> Tags:
    """Reads a GeoTIFF's tags, a JPEG 2000 file's boxes, or world, .prj and .aux.xml files.

    Returns:
        The GeoTIFF tags that give a result of the same size the same grid and CRS. The list is
        empty if the image has no georeference.
    """
    try:
        tags = _read_embedded_tags(path)
        codes = {tag[0] for tag in tags}
        if codes.isdisjoint((_TIE_POINTS, _MATRIX)):
            tags += _read_sidecar_transform(path)
        if tags and _KEYS not in codes:
            tags += _read_sidecar_crs(path)
        return tags
    except (OSError, ValueError, SyntaxError, struct.error) as error:
        raise UserError(f"The georeference of {path} cannot be read ({error}).") from None


def get_transform(tags: Tags) -> np.ndarray | None:
    """Returns the [2, 3] matrix from a pixel corner (column, row, 1) to map coordinates (x, y)."""
    values = {tag[0]: np.ravel(tag[3]) for tag in tags}
    if len(values.get(_MATRIX, ())) == 16:
        transform = np.reshape(values[_MATRIX], (4, 4))[:2, [0, 1, 3]]
    elif len(values.get(_PIXEL_SCALE, ())) > 1 and len(values.get(_TIE_POINTS, ())) == 6:
        column, row, _, x, y, _ = values[_TIE_POINTS]
        x_step, y_step = values[_PIXEL_SCALE][:2]
        transform = np.array([[x_step, 0, x - column * x_step], [0, -y_step, y + row * y_step]])
    else:
        return None
    is_centred = _get_keys(tags).get(_RASTER_KEY) == _PIXEL_IS_POINT
    return transform @ _CENTRE_TO_CORNER if is_centred else transform


def get_epsg_code(tags: Tags) -> int | None:
    """Returns the EPSG code of the CRS, or None if the CRS is absent or user-defined."""
    keys = _get_keys(tags)
    code = keys.get(_GEOGRAPHIC_KEY if keys.get(_MODEL_KEY) == 2 else _PROJECTED_KEY)
    return None if code in (0, _USER_DEFINED) else code


def read_auxiliary_value(path: Path, element_path: str) -> str | None:
    """Returns the text of an element of GDAL's .aux.xml file for `path`, if both exist."""
    auxiliary_path = path.with_name(f"{path.name}.aux.xml")
    if not auxiliary_path.is_file():
        return None
    return ElementTree.parse(auxiliary_path).findtext(element_path)


def _get_keys(tags: Tags) -> dict[int, int]:
    directory: list[int] = next((np.ravel(tag[3]).tolist() for tag in tags if tag[0] == _KEYS), [])
    return dict(zip(directory[4::4], directory[7::4], strict=False))


def _read_embedded_tags(path: Path) -> Tags:
    with path.open("rb") as file:
        signature = file.read(8)
        file.seek(0)
        if signature[:2] in (b"II", b"MM"):
            return _read_tiff_tags(file)
        return _read_jpeg_2000_tags(file) if signature[4:] == b"jP  " else []


def _read_tiff_tags(file: Any) -> Tags:
    tags: Tags = []
    with tifffile.TiffFile(file) as tiff:
        for tag in tiff.pages.first.tags:
            if tag.code == _KEY_TEXT:
                # tifffile writes only ASCII strings, and the keys hold byte offsets into the text.
                tiff.filehandle.seek(tag.valueoffset)
                tags.append((tag.code, "s", 0, tiff.filehandle.read(tag.count), False))
            elif tag.code in _GEOTIFF_TAGS:
                tags.append((tag.code, tag.dtype, tag.count, tag.value, False))
    return tags


def _read_jpeg_2000_tags(file: Any) -> Tags:
    """Reads the GeoJP2 box, which holds a GeoTIFF file, or else the GMLJP2 box."""
    gml = b""
    while len(header := file.read(8)) == 8:
        box_size, box_type = struct.unpack(">I4s", header)
        content_size = struct.unpack(">Q", file.read(8))[0] - 16 if box_size == 1 else box_size - 8
        if content_size < 0:  # the last box extends to the end of the file
            break
        if box_type == b"asoc":
            gml += file.read(content_size)
        elif box_type != b"uuid":
            file.seek(content_size, io.SEEK_CUR)
        elif (content := file.read(content_size)).startswith(_GEOJP2_UUID):
            return _read_tiff_tags(io.BytesIO(content[16:]))
    return _parse_gml(gml.decode(errors="replace").partition("RectifiedGrid ")[2])


def _parse_gml(grid_text: str) -> Tags:
    vectors = re.findall(r"<gml:(?:pos|coordinates|offsetVector)\b[^>]*>([^<]+)", grid_text)
    if len(vectors) < 3:
        return []
    origin, column_step, row_step = (text.replace(",", " ").split()[:2] for text in vectors[:3])
    transform = np.array([column_step, row_step, origin], float).T @ _CENTRE_TO_CORNER
    crs = re.search(r'srsName="[^"]*EPSG[^"]*\D(\d+)"', grid_text)
    if not crs:
        return _make_transform_tags(transform)
    is_geographic = 4000 <= int(crs[1]) < 5000  # these have the latitude first
    transform_tags = _make_transform_tags(transform[::-1] if is_geographic else transform)
    return transform_tags + _make_epsg_tags(int(crs[1]), is_geographic)


def _read_sidecar_transform(path: Path) -> Tags:
    if text := read_auxiliary_value(path, "GeoTransform"):
        return _make_transform_tags(np.array(text.split(","), float).reshape(2, 3)[:, [1, 2, 0]])
    suffix = path.suffix.lower()
    text = _read_sidecar(path, f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld")
    if not text:
        return []
    values = np.array(text.replace(",", ".").split()[:6], float)  # some locales write 0,5
    return _make_transform_tags(values.reshape(3, 2).T @ _CENTRE_TO_CORNER)


def _read_sidecar_crs(path: Path) -> Tags:
    wkt = (read_auxiliary_value(path, "SRS") or _read_sidecar(path, ".prj") or "").strip()
    if not wkt:
        return []
    crs = re.fullmatch(r'(?s)(PROJ|GEOG).*(?:AUTHORITY|ID)\["EPSG", *"?(\d+)"?\]\s*\]', wkt)
    if crs and int(crs[2]) < _USER_DEFINED:
        return _make_epsg_tags(int(crs[2]), crs[1] == "GEOG")
    # GDAL and ArcGIS read any other CRS from a citation with this prefix.
    citation = f"ESRI PE String = {wkt}|".encode()
    keys_tag = _make_keys_tag(_USER_DEFINED, (_CITATION_KEY, _KEY_TEXT, len(citation), 0))
    return [keys_tag, (_KEY_TEXT, "s", 0, citation, False)]


def _read_sidecar(path: Path, *suffixes: str) -> str | None:
    for suffix in (*suffixes, *map(str.upper, suffixes)):
        if (sidecar_path := path.with_name(path.stem + suffix)).is_file():
            return sidecar_path.read_text("utf-8-sig", "replace")
    return None


def _make_transform_tags(transform: np.ndarray) -> Tags:
    (x_step, x_shear, x), (y_shear, y_step, y) = transform.tolist()
    if x_shear == y_shear == 0 and y_step < 0 < x_step:
        return [
            (_PIXEL_SCALE, "d", 3, (x_step, -y_step, 0), False),
            (_TIE_POINTS, "d", 6, (0, 0, 0, x, y, 0), False),
        ]
    matrix = (x_step, x_shear, 0, x, y_shear, y_step, 0, y, 0, 0, 0, 0, 0, 0, 0, 1)
    return [(_MATRIX, "d", 16, matrix, False)]


def _make_epsg_tags(code: int, is_geographic: bool) -> Tags:
    model = 2 if is_geographic else 1
    key = _GEOGRAPHIC_KEY if is_geographic else _PROJECTED_KEY
    return [_make_keys_tag(model, (key, 0, 1, code))]


def _make_keys_tag(model: int, crs_key: tuple[int, ...]) -> tuple[Any, ...]:
    directory = (1, 1, 0, 3, _MODEL_KEY, 0, 1, model, _RASTER_KEY, 0, 1, 1, *crs_key)
    return _KEYS, "H", len(directory), directory, False
