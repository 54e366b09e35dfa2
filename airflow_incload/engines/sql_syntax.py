r"""Where strings, quoted names and comments begin and end, in each dialect's SQL.

These are not taken from sqlparse, whose lexer has one set of rules for all dialects. It takes ``\'`` for an escaped
quote, so ``'C:\'`` runs on into the next string, though only MySQL reads it so. It also takes PostgreSQL's operator
``#`` for the start of a comment. Either would hide a part of a filter from us, or put a value into the log.
"""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Syntax:
    """Regular expressions. Each matches only a part that ends, so a stray quote hides no code."""

    string: str
    quoted_name: str
    line_comment: str

    @property
    def opaque(self) -> str:
        """Any part in which a quote or a keyword means nothing. A group names its kind."""
        return (
            rf"(?P<string>(?s:{self.string}))"
            rf"|(?P<quoted_name>{self.quoted_name})"
            rf"|(?P<line_comment>{self.line_comment})"
            r"|(?P<block_comment>(?s:/\*.*?\*/))"
        )


def _in_quotes(quote: str) -> str:
    return f"{quote}(?:[^{quote}]|{quote}{quote})*+{quote}"


def _in_quotes_with_escapes(quote: str) -> str:
    return rf"{quote}(?:[^{quote}\\]|\\.|{quote}{quote})*+{quote}"


_ESCAPE_STRING = r"(?<!\w)[eE]" + _in_quotes_with_escapes("'")
_DOLLAR_TAG = r"(?<![\w$])\$(?:[^\W\d]\w*)?\$"
_DOLLAR_QUOTED = rf"(?-i:(?P<tag>{_DOLLAR_TAG}).*?(?P=tag))"
OPENING = rf"""(?<!\w)[eE]'|['"]|{_DOLLAR_TAG}|/\*"""
"""What begins a string or a block comment in any dialect."""

STANDARD = Syntax(
    string="|".join([_in_quotes("'"), _ESCAPE_STRING, _DOLLAR_QUOTED]),
    quoted_name=r'"[^"]*"|`[^`]*`',
    line_comment=r"--[^\n]*",
)
MYSQL = Syntax(
    string="|".join(map(_in_quotes_with_escapes, "'\"")),
    quoted_name=r"`[^`]*`",
    line_comment=r"(?:--(?!\S)|[#])[^\n]*",
)
"""Double quotes count as a string's here, although they are a name's under ANSI_QUOTES."""
MYSQL_WITHOUT_ESCAPES = replace(MYSQL, string="|".join(map(_in_quotes, "'\"")))
SNOWFLAKE = replace(STANDARD, string="|".join([_in_quotes_with_escapes("'"), _DOLLAR_QUOTED]))
WITH_BRACKETS = replace(STANDARD, string=_in_quotes("'"), quoted_name=rf"{STANDARD.quoted_name}|\[[^\]]*\]")

_BY_DIALECT = {
    "mysql": MYSQL,
    "mariadb": MYSQL,
    "snowflake": SNOWFLAKE,
    "sqlite": WITH_BRACKETS,
    "mssql": WITH_BRACKETS,
}


def syntax_of(dialect: str) -> Syntax:
    """The syntax of a dialect, by SQLAlchemy's name for it."""
    return _BY_DIALECT.get(dialect, STANDARD)
