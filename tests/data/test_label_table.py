"""CSV files of image names and labels."""

import pytest

from slimc.errors import InputError
from tests.helpers.images import open_raw_data, read_labels_by_tag, read_tags, write_directories

VALID_TABLE = "file,label\n0.png,dog\n1.png,cat\n2.png,dog\n"


@pytest.fixture
def write_table(tmp_path):
    write_directories(tmp_path, {"photos": 3})

    def write_table(text, name="labels.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write_table


@pytest.mark.parametrize(
    "text",
    [
        VALID_TABLE,
        VALID_TABLE.replace(",", ";"),
        VALID_TABLE.replace(",", "\t"),
        VALID_TABLE.replace(",", " , "),
        VALID_TABLE.replace("\n", "\r\n"),
        VALID_TABLE.replace("\n", "\r"),
        VALID_TABLE.replace("\n", "\n,\n\n"),
        VALID_TABLE.replace(".png", ".PNG"),
        VALID_TABLE.replace(".png", ""),
        VALID_TABLE.replace("file,label", "Bild,Tierart"),
        VALID_TABLE.removeprefix("file,label\n"),
        VALID_TABLE.removeprefix("file,label\n").replace(",", " "),
        "\ufeff" + VALID_TABLE,
        "Pets, labelled in May\n\n" + VALID_TABLE + "Total: 3\n",
        "sep=;\n" + VALID_TABLE.replace(",", ";"),
        ',Label,Notes,File Name\n0,dog,"a, b",photos\\0.png\n1,cat,,./photos/1.png\n2,dog,,C:\\old\\photos\\2.png\n',
        ",id,breed\n0,2,dog\n1,0,dog\n2,1,cat\n",
    ],
)
def test_label_table_in_any_dialect_gives_same_labels(write_table, text):
    path = write_table(text)
    for source in (path, path.parent):
        data = open_raw_data(source)
        assert (read_labels_by_tag(data), data.class_names) == ({0: 1, 1: 0, 2: 1}, ["cat", "dog"])


@pytest.mark.parametrize(
    ("labels", "names", "expected"),
    [
        (["0", "1e1", "2.0"], None, [0, 10, 2]),
        (["1", "10", "2"], None, [0, 2, 1]),
        (["1", "2", "2"], ["a", "b", "c"], [1, 2, 2]),
        (["1", "2", "2"], ["2", "1"], [1, 0, 0]),
        (["Cat", "cat", "dog"], ["dog", "cat"], [1, 1, 0]),
        (["caf\u00e9", "bar\0", "cafe\u0301"], None, [1, 0, 1]),
        (["0.5", "-2", "1e1"], None, [0.5, -2, 10]),
    ],
)
def test_label_table_encodes_names_indices_and_floats(write_table, labels, names, expected):
    path = write_table("".join(f"{index}.png,{label}\n" for index, label in enumerate(labels)))
    assert read_labels_by_tag(open_raw_data(path, class_names=names)) == dict(enumerate(expected))


def test_label_table_with_split_column_assigns_splits(write_table):
    data = open_raw_data(write_table("file,label,split\n0.png,a,train\n1.png,b,Valid\n2.png,b,train\n"))
    assert (read_tags(data.train), read_tags(data.val)) == ([0, 2], [1])


def test_per_split_tables_resolve_duplicate_filenames(tmp_path):
    write_directories(tmp_path, {"train": 2, "val": 1})
    (tmp_path / "train.csv").write_text("file,label\n0.png,a\n1.png,b\n")
    (tmp_path / "val.csv").write_text("file,label\n0.png,b\n")
    data = open_raw_data(tmp_path)
    assert (read_labels_by_tag(data), read_tags(data.val)) == ({0: 0, 1: 1, 2: 1}, [2])


def test_label_table_infers_splits_from_directories(tmp_path):
    write_directories(tmp_path, {"train": 2, "val": 1})
    (tmp_path / "labels.csv").write_text("train/0.png,a\ntrain/1.png,b\nval/0.png,b\n")
    assert read_tags(open_raw_data(tmp_path).val) == [2]


def test_label_table_overrides_class_directories_only_with_label_header(tmp_path):
    write_directories(tmp_path, {"a": 1, "b": 1})
    for heading, expected in (("photographer", ["a", "b"]), ("label", ["x", "y"])):
        (tmp_path / "list.csv").write_text(f"file,{heading}\na/0.png,x\nb/0.png,y\n")
        assert open_raw_data(tmp_path).class_names == expected


def test_label_table_reports_rows_without_file_or_label(write_table):
    data = open_raw_data(write_table("file,label\ngone.png,cat\n0.png,dog\n1.png,\n2.png,cat\n"))
    assert read_labels_by_tag(data) == {0: 1, 2: 0}
    assert any("Skipped 2 row(s)" in note and "line 2" in note and "line 4" in note for note in data.notes)


def test_open_data_ignores_unrelated_table(write_table):
    data = open_raw_data(write_table("epoch,loss\n0,0.9\n1,0.5\n2,0.4\n", "results.csv").parent)
    assert data.kind == "unlabelled"
    assert "results.csv" in str(data.notes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_TABLE + "0.png,cat\n", "line 5: 0.png is both 'dog' and 'cat'"),
        (VALID_TABLE.replace("cat", "Dog"), "'Dog' and 'dog' may be one class or two"),
        (VALID_TABLE.replace("cat", "dog."), "may be one class or two"),
        ("0.png,0\n1.png,#REF!\n2.png,1\n", "Most labels are numbers, but not '#REF!'"),
        (VALID_TABLE.replace("cat", "cat,black"), "line 3 has more cells"),
        (VALID_TABLE.replace("cat", '"cat'), "quote"),
        (VALID_TABLE.encode("utf-16"), "not UTF-8"),
        ("file,breed,colour\n0.png,a,b\n1.png,a,c\n", "2 columns that could hold the labels"),
        ("file;label\n0.png;1,234\n1.png;2\n", "decimals or thousands"),
        ("file,label,split\n0.png,a,later\n", "line 2: the split is 'later'"),
        ("file,label\nx.png,a\n", "no column that names images"),
        ("", "no column that names images"),
    ],
)
def test_ambiguous_label_table_raises_input_error(write_table, text, message):
    with pytest.raises(InputError, match=message):
        open_raw_data(write_table(text))


def test_label_table_with_ambiguous_filename_raises_input_error(write_table, tmp_path):
    write_directories(tmp_path, {"more": 1})
    with pytest.raises(InputError, match=r"line 2: '0\.png' could be"):
        open_raw_data(write_table(VALID_TABLE))


@pytest.mark.parametrize(
    "labels",
    [
        ["1 237,25", "-3,5", "1000"],
        ["1\N{NARROW NO-BREAK SPACE}237,25", "\N{MINUS SIGN}3,50", "1\N{NO-BREAK SPACE}000"],
        ["1.237,25", "-3,5", "1.000"],
        ["1,237.25", "-3.5", "1,000"],
        ["1'237.25", "-3.5", "1'000"],
    ],
)
def test_label_table_with_localized_numbers_gives_regression_targets(write_table, labels):
    path = write_table("".join(f"{index}.png;{label}\n" for index, label in enumerate(labels)))
    assert read_labels_by_tag(open_raw_data(path)) == {0: 1237.25, 1: -3.5, 2: 1000}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1,5", "2.5", "3"], "different decimal separators"),
        (["1.5 kg", "2.25 kg", "3 kg"], "without a unit"),
        (["1.5", "2", "1e99"], "range of float32"),
    ],
)
def test_label_table_with_invalid_numbers_raises_input_error(write_table, labels, message):
    with pytest.raises(InputError, match=message):
        open_raw_data(write_table("".join(f"{index}.png;{label}\n" for index, label in enumerate(labels))))


def test_label_table_for_regression_keeps_integer_values(write_table):
    data = open_raw_data(write_table("0.png,35\n1.png,20\n2.png,71\n"), regression=True)
    assert read_labels_by_tag(data) == {0: 35, 1: 20, 2: 71}


def test_label_table_resolves_foreign_absolute_paths_with_one_filename(tmp_path):
    write_directories(tmp_path, {f"{index}/left": 1 for index in range(250)})
    rows = [f"D:\\clips\\{index}\\left\\0.png,{index}\n" for index in range(250)]
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(rows))
    assert read_labels_by_tag(open_raw_data(tmp_path)) == {index: index for index in range(250)}
