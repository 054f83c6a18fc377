//! Rows and values.

use std::marker::PhantomData;

use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
use pgrx::pg_sys::{self, Datum, Oid};

use super::{ffi, string};

/// A row that a trigger was given, or a saved one.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    tuple: &'a pg_sys::HeapTupleData,
    description: pg_sys::TupleDesc,
}

/// A copy of a row, good until its transaction ends.
pub struct SavedRow {
    relation: Oid,
    length: u32,
    /// In words, for the alignment.
    data: Box<[u64]>,
}

#[derive(Clone, Copy)]
pub struct Value<'a> {
    pub(super) type_oid: Oid,
    modifier: i32,
    pub(super) datum: Option<Datum>,
    owner: PhantomData<&'a ()>,
}

/// What an AFTER ROW trigger was told.
pub struct RowChange<'a> {
    pub relation: Oid,
    pub old: Option<Row<'a>>,
    pub new: Option<Row<'a>>,
    pub at_commit: bool,
}

impl<'a> RowChange<'a> {
    /// `None` for any other kind of trigger.
    pub(super) fn new(trigger: &'a pg_sys::TriggerData) -> Option<Self> {
        let event = trigger.tg_event;
        if !pgrx::trigger_fired_after(event) || !pgrx::trigger_fired_for_row(event) {
            return None;
        }
        // SAFETY: Postgres fills in the relation, the trigger, and the tuples that the event has.
        unsafe {
            let relation = &*trigger.tg_relation;
            let row = |tuple: pg_sys::HeapTuple| {
                tuple.as_ref().map(|tuple| Row { tuple, description: relation.rd_att })
            };
            let (old, new) = match pgrx::trigger_fired_by_insert(event) {
                true => (None, row(trigger.tg_trigtuple)),
                false => (row(trigger.tg_trigtuple), row(trigger.tg_newtuple)),
            };
            Some(Self {
                relation: relation.rd_id,
                old,
                new,
                at_commit: (*trigger.tg_trigger).tginitdeferred,
            })
        }
    }
}

impl<'a> Row<'a> {
    pub fn value(self, column: i16) -> Value<'a> {
        // SAFETY: the description is the tuple's. SPI's accessors check the column's number.
        unsafe {
            let tuple = std::ptr::from_ref(self.tuple).cast_mut();
            let mut is_null = true;
            let datum = pg_sys::SPI_getbinval(tuple, self.description, column.into(), &mut is_null);
            let description = pgrx::PgTupleDesc::from_pg_unchecked(self.description);
            let (type_oid, modifier) = description
                .get(column as usize - 1)
                .map_or((Oid::INVALID, -1), |a| (a.atttypid, a.atttypmod));
            Value::new(type_oid, modifier, (!is_null).then_some(datum))
        }
    }

    pub fn save(self, relation: Oid) -> SavedRow {
        let length = self.tuple.t_len;
        let mut data = vec![0u64; (length as usize).div_ceil(8)].into_boxed_slice();
        // SAFETY: the tuple has `length` bytes, and `data` has room for them.
        unsafe {
            data.as_mut_ptr().cast::<u8>().copy_from(self.tuple.t_data.cast(), length as usize)
        };
        SavedRow { relation, length, data }
    }
}

impl SavedRow {
    pub fn read<T>(&self, read: impl FnOnce(Row) -> T) -> T {
        // SAFETY: the transaction that wrote the row still holds its lock, so the table has the
        // same columns and the row's toasted values exist. The tuple is only read.
        unsafe {
            let relation = pgrx::PgRelation::open(self.relation);
            let tuple = pg_sys::HeapTupleData {
                t_len: self.length,
                t_tableOid: self.relation,
                t_data: self.data.as_ptr().cast_mut().cast(),
                ..Default::default()
            };
            // Detoasting needs a snapshot, and at commit there is none.
            pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
            let result = read(Row { tuple: &tuple, description: relation.rd_att });
            pg_sys::PopActiveSnapshot();
            result
        }
    }
}

// SAFETY, for the methods below: the datum is of the type, and lives during the value's lifetime.
impl Value<'_> {
    pub(super) fn new(type_oid: Oid, modifier: i32, datum: Option<Datum>) -> Self {
        Self { type_oid, modifier, datum, owner: PhantomData }
    }

    pub fn is_null(self) -> bool {
        self.datum.is_none()
    }

    /// The type's text form, under the current settings.
    pub fn text(self) -> Option<String> {
        let (mut output, mut is_varlena) = (Oid::INVALID, false);
        self.datum.map(|datum| unsafe {
            pg_sys::getTypeOutputInfo(self.type_oid, &mut output, &mut is_varlena);
            string(pg_sys::OidOutputFunctionCall(output, datum))
        })
    }

    /// Whether the two are stored alike. Values that are not may still be equal.
    pub fn is_identical(self, other: Self) -> bool {
        let (Some(a), Some(b)) = (self.datum, other.datum) else {
            return self.is_null() && other.is_null();
        };
        let (mut length, mut by_value) = (0, false);
        unsafe {
            pg_sys::get_typlenbyval(self.type_oid, &mut length, &mut by_value);
            guarded(|| ffi::datumIsEqual(a, b, by_value, length.into()))
        }
    }

    /// Its size once it is detoasted, or 0 for a type of fixed size.
    pub fn size(self) -> usize {
        self.datum.map_or(0, |datum| unsafe {
            if pg_sys::get_typlen(self.type_oid) == -1 {
                pg_sys::toast_raw_datum_size(datum)
            } else {
                0
            }
        })
    }

    /// If it is `now()` to the column's precision, the seconds that the session's time zone added.
    pub fn offset_from_now(self) -> Option<i64> {
        let value = self.datum?.value() as i64;
        unsafe {
            let mut modifier = self.modifier;
            let base = pg_sys::getBaseTypeAndTypmod(self.type_oid, &mut modifier);
            let now = pg_sys::GetCurrentTransactionStartTimestamp();
            let local = match base {
                pg_sys::TIMESTAMPTZOID => now,
                pg_sys::TIMESTAMPOID => {
                    pgrx::direct_function_call(pg_sys::timestamptz_timestamp, &[Some(now.into())])?
                }
                _ => return None,
            };
            let step = 10_u64.pow(if modifier < 0 { 0 } else { 6 - modifier.min(6) as u32 });
            [now, local]
                .into_iter()
                .find(|time| value.abs_diff(*time) < step)
                .map(|time| (time - now) / 1_000_000)
        }
    }
}
