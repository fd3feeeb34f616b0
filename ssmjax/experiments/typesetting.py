"""Tables as LaTeX, in a file that compiles by itself and can also be `\\input` into a paper, with no packages."""

import re
import unicodedata
from collections.abc import Sequence

from ssmjax.experiments.tables import Table

# LaTeX makes \@nodocument harmless once a document has begun. Braces keep the definitions to this file.
_OPENING = r"""% Compile this file, or \input it in a document.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\ssmjaxend{}
\else
  \documentclass{article}
  \usepackage{graphicx}
  \pagestyle{empty}
  \begin{document}
  \def\ssmjaxend{\end{document}}
\fi
\begingroup
% A character and its code point, which is shown if the fonts lack the character.
\ifdefined\Umathcode
  \def\ssmjaxchar#1#2{\iffontchar\font"#2 #1\else[U+#2]\fi}
\else
  \def\ssmjaxold{OT1}
  \def\ssmjaxchar#1#2{\ifcsname u8:\detokenize{#1}\endcsname
    {\expandafter\ifx\csname f@encoding\endcsname\ssmjaxold\fontencoding{T1}\selectfont\fi#1}\else[U+#2]\fi}
\fi
% A table that is too wide shrinks to fit, if the document has loaded graphicx.
\def\ssmjaxfit#1{\sbox0{#1}\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{#1}}\fi\fi
  \par\noindent\usebox0\par\medskip}
"""
_CLOSING = "\\endgroup\n\\ssmjaxend\n"
_SPELT = {it: f"\\{it}" for it in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    # At the start of a line, these would be read as options of the line break before it.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
}
_NEGATIVE = re.compile(r"(?<!\S)-(?=\d+\.\d)")
_JOINING = re.compile(r"([-, ])(?=\1)")  # TeX would make one mark of two


def as_latex(tables: Sequence[Table]) -> bytes:
    return (_OPENING + "".join(map(_tabular, tables)) + _CLOSING).encode()


def escape(text: str) -> str:
    """So that TeX prints it, whatever it holds."""
    return _JOINING.sub(r"\1{}", "".join(map(_character, unicodedata.normalize("NFC", text))))


def _character(character: str) -> str:
    code = f"{ord(character):04X}"
    if not character.isprintable():
        return f"{{[}}U+{code}]"
    if character in _SPELT or character.isascii():
        return _SPELT.get(character, character)
    return f"\\ssmjaxchar{{{character}}}{{{code}}}"


def _tabular(table: Table) -> str:
    headings, *lines = (" & ".join(map(_cell, line, table.alignments)) + r" \\" for line in table.lines)
    title = [rf"\multicolumn{{{len(table.alignments)}}}{{l}}{{{escape(table.title)}}} \\"] if table.title else []
    columns = table.alignments.replace("<", "l").replace(">", "r")
    body = [*title, r"\hline", headings, r"\hline", *lines, r"\hline"]
    return "\n".join([rf"\ssmjaxfit{{\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}}", ""])


def _cell(text: str, alignment: str) -> str:
    """Numbers are on the right, and get a true minus sign."""
    return _NEGATIVE.sub("$-$", escape(text)) if alignment == ">" else escape(text)
