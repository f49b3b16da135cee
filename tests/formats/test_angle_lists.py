"""Measured angles, as laboratories list them."""

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from sciray.errors import UserError
from sciray.formats.ct.acquisition_options import AcquisitionOptions
from sciray.formats.ct.angle_lists import read_angle_list
from sciray.formats.ct.stacks import ImageSource
from tests.support.plain_scans import COUNTS, DEGREES, get_inferences, open_raw_scan, write_images, write_settings

MEASURED = np.round(DEGREES + 4 * np.sin(np.radians(DEGREES)), 3)


@pytest.fixture
def directory(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", COUNTS)
    write_settings(tmp_path, arc=None)
    return tmp_path


def write_angles(directory, line, title="", degrees=MEASURED, encoding="utf-8"):
    lines = [
        line.format(index=index, degrees=angle, radians=np.radians(angle), jitter=500 + index % 3, time=0.3 * index)
        for index, angle in enumerate(degrees)
    ]
    (directory / "angles.txt").write_text("\n".join([title, *lines]), encoding)


def read_degrees(directory, **options):
    return np.degrees(open_raw_scan(directory, **options).geometry.view_angles)


@pytest.mark.parametrize(
    ("title", "line"),
    [
        ("", "{radians}"),
        ("# angle (rad)", "{radians}"),
        ("", "{index},{degrees}"),
        ("", "{index}, {degrees}, 0.5"),
        ("", "{index}: {degrees}"),
        ("", "{degrees} 0.5"),
        ("", "{index}\t{radians}\t{jitter}"),
        ("Scan of 3 May\n\nindex,angle,exposure", "{index},{degrees},{jitter}"),
        ("time (s) angle (deg)", "{time} {degrees}"),
        ("Time [s];Theta [rad];Clock", "{time};{radians};12:00:{index:02d}"),
        ('"index","angle"', '"{index}","{degrees}"'),
    ],
)
def test_columns_and_units_are_inferred(directory, title, line):
    write_angles(directory, line, title)
    np.testing.assert_allclose(read_degrees(directory), MEASURED, atol=1e-9)


@pytest.mark.parametrize(
    ("title", "line"),
    [("", "{index},{degrees:.0f}"), ("index,angle", "{index},{degrees:.0f}"), ("", "{degrees:.0f},0")],
)
def test_integers_around_a_comma(directory, title, line):
    write_angles(directory, line, title, DEGREES)
    np.testing.assert_allclose(read_degrees(directory), DEGREES)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(8, 200),
    st.sampled_from([180, 200, 360, -360]),
    st.sampled_from([",", ";", "\t", " ", ", "]),
    st.sampled_from(["{0}", "{1}|{0}", "{0}|0.25", "{1}|{0}|0.25"]),
    st.booleans(),
    st.booleans(),
)
def test_any_table_format_gives_the_listed_angles(
    tmp_path_factory, count, arc, separator, template, is_radians, has_commas
):
    degrees = arc / count * np.arange(count) + np.random.default_rng(count).normal(0, 0.01, count)
    lines = [
        template.format(f"{value:.6f}", index)
        for index, value in enumerate(np.radians(degrees) if is_radians else degrees)
    ]
    content = "\n".join(lines).replace("|", separator)
    path = tmp_path_factory.getbasetemp() / "any_table.txt"
    path.write_text(content.replace(".", ",") if has_commas and "," not in separator else content)
    np.testing.assert_allclose(
        read_angle_list(ImageSource(path), AcquisitionOptions(), None).degrees, degrees, atol=1e-4
    )


@pytest.mark.parametrize(("line", "column"), [("{degrees:.0f} {time}", "1"), ("{degrees:.0f},{jitter}", "1")])
def test_ambiguous_columns_name_the_option(directory, line, column):
    write_angles(directory, line, degrees=DEGREES)
    with pytest.raises(UserError, match="`angle_column`"):
        read_degrees(directory)
    np.testing.assert_allclose(read_degrees(directory, angle_column=column), DEGREES)


def test_the_unit_is_reported_and_can_be_overridden(directory):
    write_angles(directory, "{radians}")
    assert get_inferences(open_raw_scan(directory))["angle_unit"] == "radians"
    np.testing.assert_allclose(read_degrees(directory, angle_unit="degrees"), np.radians(MEASURED))


def test_measured_angles_take_precedence_over_the_arc(directory):
    write_angles(directory, "{degrees}", encoding="utf-16")
    write_settings(directory, arc=360)
    assert get_inferences(open_raw_scan(directory))["angle_file"] == "angles.txt"
    np.testing.assert_allclose(read_degrees(directory), MEASURED)
    np.testing.assert_allclose(read_degrees(directory, arc=-360), -MEASURED)
    np.testing.assert_allclose(read_degrees(directory, angle_file="none"), DEGREES)
    with pytest.raises(UserError, match=r"contradicts `arc=180`"):
        read_degrees(directory, arc=180)


def test_a_list_that_names_the_images_may_have_any_order(tmp_path):
    write_images(tmp_path, "view{}.tif", COUNTS)
    lines = sorted(f"view{index}.tif,{angle}" for index, angle in enumerate(MEASURED))
    (tmp_path / "angles.csv").write_text("\n".join(lines))
    np.testing.assert_allclose(read_degrees(write_settings(tmp_path)), MEASURED)


@pytest.mark.parametrize(
    ("content", "message"),
    [("0\n15\n30", "lists 3 angles, but there are 24"), ("0\n15\nn/a", "line 3 .* 'n/a'"), ("0 0\n1", "line 2 ")],
)
def test_an_invalid_list_is_rejected_by_line(directory, content, message):
    (directory / "angles.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        read_degrees(directory)
