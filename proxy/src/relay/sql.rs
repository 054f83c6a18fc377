//! The few statements that a pooler must recognise. No guarantee of the database rests on this.

use pg_deputy_core::secret::Secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Ordinary,
    Begin,
    /// DEALLOCATE or DISCARD.
    Deallocate,
    /// What stands in for `SET deputy.token`.
    Renewal,
}

pub enum TokenUse {
    None,
    /// `SET deputy.token = '…'`, alone.
    Renewal(Secret),
    /// Any other attempt to set it, which would take the token to Postgres.
    Misplaced,
}

/// Judges by the first word.
pub fn kind(sql: &[u8]) -> Kind {
    match Lexer(sql).find(|token| *token != SEMICOLON) {
        Some(word) if word.is("begin") || word.is("start") => Kind::Begin,
        Some(word) if word.is("deallocate") || word.is("discard") => Kind::Deallocate,
        _ => Kind::Ordinary,
    }
}

pub fn has_several_statements(sql: &[u8]) -> bool {
    let tokens = Lexer(sql).skip_while(|token| *token == SEMICOLON);
    tokens.skip_while(|token| *token != SEMICOLON).any(|token| token != SEMICOLON)
}

pub fn token_use(sql: &[u8]) -> TokenUse {
    if !mentions_our_schema(sql) {
        return TokenUse::None;
    }
    if let Some(token) = renewal(Lexer(sql)) {
        return TokenUse::Renewal(token);
    }
    let (mut lexer, mut at_start) = (Lexer(sql), true);
    loop {
        if (at_start && lexer.clone().skip_set_token()) || lexer.clone().skip_set_config_token() {
            return TokenUse::Misplaced;
        }
        let Some(token) = lexer.next() else { return TokenUse::None };
        at_start = token == SEMICOLON;
    }
}

/// Spares almost every statement the lexer.
fn mentions_our_schema(sql: &[u8]) -> bool {
    memchr::memchr_iter(b'.', sql).any(|dot| {
        let before = sql[..dot].trim_ascii_end();
        let name = before.strip_suffix(b"\"").unwrap_or(before).last_chunk::<6>();
        name.is_some_and(|name| name.eq_ignore_ascii_case(b"deputy"))
    })
}

fn renewal(mut lexer: Lexer) -> Option<Secret> {
    if !(lexer.skip_set_token() && (lexer.take_word("=") || lexer.take_word("to"))) {
        return None;
    }
    let Token::Text(token) = lexer.next()? else { return None };
    let token = str::from_utf8(token).ok()?.trim();
    lexer.all(|rest| rest == SEMICOLON).then(|| Secret::new(token))
}

#[derive(Clone, Copy, PartialEq)]
enum Token<'a> {
    /// A keyword, an identifier without its quotes, or one character of punctuation.
    Word(&'a [u8]),
    /// A string constant, with its escapes as they were written.
    Text(&'a [u8]),
}

const SEMICOLON: Token = Token::Word(b";");

impl Token<'_> {
    fn is(self, word: &str) -> bool {
        matches!(self, Token::Word(own) if own.eq_ignore_ascii_case(word.as_bytes()))
    }
}

#[derive(Clone)]
struct Lexer<'a>(&'a [u8]);

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        self.skip_space();
        let word_len = self.0.iter().take_while(|b| is_in_word(**b)).count();
        Some(match self.0 {
            [] => return None,
            [b'\'', ..] => Token::Text(self.quoted(1, false)),
            [b'e' | b'E', b'\'', ..] => Token::Text(self.quoted(2, true)),
            [b'"', ..] => Token::Word(self.quoted(1, false)),
            [b'$', ..] => self.dollar_quoted(),
            _ => Token::Word(self.advance(word_len.max(1))),
        })
    }
}

impl<'a> Lexer<'a> {
    fn skip_set_token(&mut self) -> bool {
        if !self.take_word("set") {
            return false;
        }
        _ = self.take_word("session") || self.take_word("local");
        self.take_word("deputy.token")
            || (self.take_word("deputy") && self.take_word(".") && self.take_word("token"))
    }

    fn skip_set_config_token(&mut self) -> bool {
        self.take_word("set_config")
            && self.take_word("(")
            && matches!(self.next(), Some(Token::Text(name)) if Token::Word(name).is("deputy.token"))
    }

    fn take_word(&mut self, word: &str) -> bool {
        let mut ahead = self.clone();
        let found = ahead.next().is_some_and(|token| token.is(word));
        if found {
            *self = ahead;
        }
        found
    }

    fn skip_space(&mut self) {
        let mut depth = 0_usize;
        loop {
            let len = match self.0 {
                [b'/', b'*', ..] => {
                    depth += 1;
                    2
                }
                [b'*', b'/', ..] if depth > 0 => {
                    depth -= 1;
                    2
                }
                [b'-', b'-', ..] if depth == 0 => {
                    memchr::memchr2(b'\n', b'\r', self.0).unwrap_or(self.0.len())
                }
                [byte, ..] if depth > 0 || byte.is_ascii_whitespace() => 1,
                _ => return,
            };
            self.advance(len);
        }
    }

    /// `opening` is the length of what starts the constant, up to its quote.
    fn quoted(&mut self, opening: usize, backslash_escapes: bool) -> &'a [u8] {
        let quote = self.advance(opening)[opening - 1];
        let mut len = 0;
        while let Some(&byte) = self.0.get(len) {
            let doubled = byte == quote && self.0.get(len + 1) == Some(&quote);
            if byte == quote && !doubled {
                break;
            }
            len += if doubled || (backslash_escapes && byte == b'\\') { 2 } else { 1 };
        }
        let text = self.advance(len);
        self.advance(1);
        text
    }

    fn dollar_quoted(&mut self) -> Token<'a> {
        let tag_len = self.0[1..].iter().take_while(|b| is_in_word(**b) && **b != b'$').count();
        if self.0.get(1 + tag_len) != Some(&b'$') {
            return Token::Word(self.advance(1 + tag_len));
        }
        let quote = self.advance(tag_len + 2);
        let text = self.advance(memchr::memmem::find(self.0, quote).unwrap_or(self.0.len()));
        self.advance(quote.len());
        Token::Text(text)
    }

    fn advance(&mut self, len: usize) -> &'a [u8] {
        let taken;
        (taken, self.0) = self.0.split_at(len.min(self.0.len()));
        taken
    }
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}
