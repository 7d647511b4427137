//! What a login or a node's certificate entitles its holder to.

crate::string_enum! {
    pub enum Role { Node, Viewer, Submitter, Admin }
}

impl Role {
    /// People's roles include those below them. A node is not a kind of person, and no person is a node.
    pub fn includes(self, needed: Role) -> bool {
        if needed == Role::Node { self == Role::Node } else { self >= needed }
    }
}
