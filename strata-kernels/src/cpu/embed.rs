pub(crate) unsafe fn run(_: &crate::ops::Embed) {
    unimplemented!()
}
