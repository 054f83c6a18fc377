//! Whose turn it is. Users take turns, and each user's requests are served in order.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

/// Stands for an issuer and a subject. A collision could only make two users share their turns.
pub type UserId = u64;

/// Counts the slots that are held, and keeps a `W` for each request that waits for one.
pub struct Queue<W> {
    size: usize,
    per_user: usize,
    held: usize,
    waiting: usize,
    users: HashMap<UserId, User<W>>,
    /// The users who wait, and may hold one more.
    turns: VecDeque<UserId>,
}

struct User<W> {
    held: usize,
    waiters: VecDeque<W>,
    in_line: bool,
}

impl<W> Queue<W> {
    pub fn new(size: usize, per_user: usize) -> Self {
        let (users, turns) = Default::default();
        Self { size, per_user, held: 0, waiting: 0, users, turns }
    }

    /// Call [`Self::serve`] afterwards.
    pub fn resize(&mut self, size: usize, per_user: usize) {
        (self.size, self.per_user) = (size, per_user);
        for id in self.users.keys().copied().collect::<Vec<_>>() {
            self.update(id);
        }
    }

    pub fn held(&self) -> usize {
        self.held
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn knows(&self, id: UserId) -> bool {
        self.users.contains_key(&id)
    }

    /// Takes a slot if that keeps nobody waiting.
    pub fn try_take(&mut self, id: UserId) -> bool {
        if self.held >= self.size {
            return false;
        }
        let user = self.users.entry(id).or_insert_with(User::new);
        let may = user.held < self.per_user;
        user.held += usize::from(may);
        self.held += usize::from(may);
        may
    }

    pub fn wait(&mut self, id: UserId, waiter: W) {
        self.users.entry(id).or_insert_with(User::new).waiters.push_back(waiter);
        self.waiting += 1;
        self.update(id);
    }

    /// Forgets the user's first waiter that has `given_up`.
    pub fn leave(&mut self, id: UserId, given_up: impl Fn(&W) -> bool) {
        if let Some(user) = self.users.get_mut(&id)
            && let Some(place) = user.waiters.iter().position(given_up)
        {
            user.waiters.remove(place);
            self.waiting -= 1;
            self.update(id);
        }
    }

    /// Call [`Self::serve`] afterwards.
    pub fn give_back(&mut self, id: UserId) {
        if let Some(user) = self.users.get_mut(&id) {
            user.held -= 1;
            self.held -= 1;
            self.update(id);
        }
    }

    /// The next waiter, who now holds a slot.
    pub fn serve(&mut self) -> Option<(UserId, W)> {
        while self.held < self.size {
            let id = self.turns.pop_front()?;
            let Some(user) = self.users.get_mut(&id) else { continue };
            user.in_line = false;
            let waiter = (user.held < self.per_user).then(|| user.waiters.pop_front()).flatten();
            if waiter.is_some() {
                user.held += 1;
                self.held += 1;
                self.waiting -= 1;
            }
            self.update(id);
            if let Some(waiter) = waiter {
                return Some((id, waiter));
            }
        }
        None
    }

    fn update(&mut self, id: UserId) {
        let Entry::Occupied(mut entry) = self.users.entry(id) else { return };
        let user = entry.get_mut();
        if user.in_line {
        } else if !user.waiters.is_empty() && user.held < self.per_user {
            user.in_line = true;
            self.turns.push_back(id);
        } else if user.waiters.is_empty() && user.held == 0 {
            entry.remove();
        }
    }
}

impl<W> User<W> {
    fn new() -> Self {
        Self { held: 0, waiters: VecDeque::new(), in_line: false }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn users_take_turns_however_many_requests_each_has() {
        let mut queue = Queue::new(1, 1);
        assert!(queue.try_take(0));
        for (user, request) in [(1, "a1"), (1, "a2"), (1, "a3"), (2, "b1"), (3, "c1"), (2, "b2")] {
            queue.wait(user, request);
        }
        let mut holder = 0;
        let served = std::iter::from_fn(|| {
            queue.give_back(holder);
            let request;
            (holder, request) = queue.serve()?;
            Some(request)
        });
        assert_eq!(served.collect::<Vec<_>>(), ["a1", "b1", "c1", "a2", "b2", "a3"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_limit_is_passed_and_no_slot_stays_free_while_someone_may_have_it(
            steps in prop::collection::vec((0..3_u8, 0..4_u64), 0..200),
        ) {
            let (mut queue, mut held, mut waiting) = (Queue::new(3, 2), [0; 4], [0; 4]);
            for (step, id) in steps {
                let user = id as usize;
                match step {
                    0 if queue.try_take(id) => held[user] += 1,
                    0 => {
                        queue.wait(id, ());
                        waiting[user] += 1;
                    }
                    1 if held[user] > 0 => {
                        queue.give_back(id);
                        held[user] -= 1;
                    }
                    _ if waiting[user] > 0 => {
                        queue.leave(id, |()| true);
                        waiting[user] -= 1;
                    }
                    _ => {}
                }
                while let Some((id, ())) = queue.serve() {
                    held[id as usize] += 1;
                    waiting[id as usize] -= 1;
                }
                prop_assert_eq!(queue.held(), held.iter().sum::<usize>());
                prop_assert_eq!(queue.waiting(), waiting.iter().sum::<usize>());
                prop_assert!(queue.held() <= 3 && held.iter().all(|held| *held <= 2));
                prop_assert!(queue.held() == 3 || (0..4).all(|u| waiting[u] == 0 || held[u] == 2));
            }
        }
    }
}
