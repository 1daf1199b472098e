pub(crate) unsafe fn run(_: &crate::ops::Gdn) {
    unimplemented!()
}
