import pytest

from tvta.data.importing.labels import read_labels
from tvta.errors import TvtaError


def parse_text(text, directory):
    (directory / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_labels(directory / "labels.csv")


@pytest.mark.parametrize(
    "text",
    [
        "file,word,start_ms,end_ms\na.npy,lights on,950,1250\n",
        "\ufeffFile;Word;Start (s);End (s);Notes\r\n;;;;\r\na.npy;lights on;0,95;1,250;fine\r\n",
        'My recordings\n\nword\tendUs\tstartUs\tfile\n" lights\u00a0on"\t1.25E+06\t950000\ta.npy',
        "sep=;\nfile;label;start_s;end_s;;\na.npy;lights on;0.950;1.250;;\n",
        "file, word, start_ns, end_ms\r a.npy , lights on, 950000000, 1250.0\r",
        "file,word,start_s,end_s\na.npy,lights on,00:00.95,0:00:01.25\n",
        'file,word,start_ns,end_ms\na.npy,lights on,"950,000,000","1,250.00"\n',
        "file;word;start_us;end_ms\na.npy;lights on;950\u00a0000;1.250,0\n",
    ],
)
def test_spreadsheet_dialects_parse_equally(text, tmp_path):
    (label,) = parse_text(text, tmp_path)
    assert (label.file, label.word, label.times_us) == ("a.npy", "lights on", (950_000, 1_250_000))


def test_optional_columns_and_times_parse(tmp_path):
    text = 'file,word,start_ms,end_ms,split,speaker,roi\na,yes,,,Validation,Ann,"1,2,30,40"\nb,no\n'
    whole, minimal = parse_text(text, tmp_path)
    assert (whole.times_us, whole.split, whole.speaker, whole.roi) == (None, "val", "Ann", (1, 2, 30, 40))
    assert (minimal.word, minimal.split, minimal.speaker, minimal.roi, minimal.line) == (
        "no",
        None,
        None,
        None,
        "labels.csv, line 3",
    )


def test_unix_time_preserves_microseconds(tmp_path):
    (label,) = parse_text("word,start_ns,end_s\nyes,1700000000123457000,1700000000.623459\n", tmp_path)
    assert label.times_us == (1_700_000_000_123_457, 1_700_000_000_623_459)


def test_audacity_regions_and_points_parse(tmp_path):
    labels = parse_text(
        "1.500000\t2.250000\tyes\n\\\t-1.000000\t6334.5\n3,125000\t3,125000\tno\n4.0\t5.0\t\n", tmp_path
    )
    assert [(label.word, label.times_us) for label in labels] == [
        ("yes", (1_500_000, 2_250_000)),
        ("no", (3_125_000, 3_125_000)),
        ("", (4_000_000, 5_000_000)),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,word,start,end\na,yes,1,2", "unit in their names"),
        ("file,word,from_ms,to_ms\na,yes,1,2", "from_ms"),
        ('file,word,start_ms,end_ms\na,yes,950,"1,250"', "line 2: the time '1,250' is ambiguous"),
        ("file;word;start_ms;end_ms\na;yes;950;1.250", "is ambiguous"),
        ("file;word;start_s;end_s\na;yes;999,5;1.000", "is ambiguous"),
        ("file,word,start_ms,end_ms\na,yes,9,nan", "'nan' is not a time"),
        ("file,word,start_ms,end_ms\na,yes,9,", "'' is not a time"),
        ("file,word,start_ms,end_ms\na,yes,9,8", "ends before it starts"),
        ("file,word,start_s,end_s\na,yes,9,1e40", "too large"),
        ("file,word,roi\na,yes,1,2,3,4", "put quotes"),
        ('file,word\na,"yes\nb,no\n', "not a row"),
        ("file,word,split\na,yes,tset", "no split is named 'tset'"),
        ("file,word,label\na,yes,no", "two columns"),
        ("file,word\n", "no labels"),
        ("a,yes,1,2\n", "a header such as"),
        (b"file,word\na,caf\xe9", "CSV UTF-8"),
    ],
)
def test_ambiguous_table_raises(text, message, tmp_path):
    with pytest.raises(TvtaError, match=f"labels.csv: .*{message}"):
        parse_text(text, tmp_path)
